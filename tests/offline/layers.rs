//! The import rules of `src/`: no import of a higher layer, and no cycle between sibling modules.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use proc_macro2::{TokenStream, TokenTree};
use syn::{UseTree, visit, visit::Visit};

/// Each top-level module may import only from those after it.
const LAYERS: [&str; 21] = [
    "cli",
    "controller",
    "tolerate",
    "status",
    "package",
    "reconcile",
    "serve",
    "flags",
    "cluster",
    "plan",
    "scheduling",
    "targets",
    "render",
    "settings",
    "values",
    "manifest",
    "toleration",
    "object",
    "text",
    "backoff",
    "error",
];

/// The modules whose children must have no import cycle.
const ACYCLIC_MODULES: [&str; 4] = ["package", "plan", "reconcile", "status"];

/// Both paths start at the crate root.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Import {
    importer: Vec<String>,
    target: Vec<String>,
}

#[derive(Default)]
struct ImportCollector {
    current_module: Vec<String>,
    imports: BTreeSet<Import>,
}

impl ImportCollector {
    /// Ignores a `path` that does not start with `crate` or `super`.
    fn add_path(&mut self, path: &[String]) {
        let super_count = path.iter().take_while(|segment| *segment == "super").count();
        let target = match path {
            [first, rest @ ..] if first == "crate" => rest.to_vec(),
            _ if super_count > 0 => {
                [&self.current_module[..self.current_module.len() - super_count], &path[super_count..]].concat()
            }
            _ => return,
        };
        self.imports.insert(Import { importer: self.current_module.clone(), target });
    }

    fn add_use_tree(&mut self, prefix: &[String], tree: &UseTree) {
        let join_path = |segment: &syn::Ident| [prefix, &[segment.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_use_tree(&join_path(&path.ident), &path.tree),
            UseTree::Name(name) => self.add_path(&join_path(&name.ident)),
            UseTree::Rename(rename) => self.add_path(&join_path(&rename.ident)),
            UseTree::Glob(_) => self.add_path(prefix),
            UseTree::Group(group) => {
                for item in &group.items {
                    self.add_use_tree(prefix, item);
                }
            }
        }
    }

    /// `syn` does not parse the arguments of macros and attributes, so their paths are read from tokens.
    fn add_token_paths(&mut self, tokens: TokenStream) {
        let mut path = Vec::new();
        let mut colon_count = 0;
        for token in tokens {
            if matches!(&token, TokenTree::Punct(punct) if punct.as_char() == ':') {
                colon_count += 1;
                continue;
            }
            if colon_count != 2 {
                self.add_path(&std::mem::take(&mut path));
            }
            colon_count = 0;
            match token {
                TokenTree::Ident(segment) => path.push(segment.to_string()),
                TokenTree::Group(group) => self.add_token_paths(group.stream()),
                _ => {}
            }
        }
        self.add_path(&path);
    }
}

impl Visit<'_> for ImportCollector {
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        self.current_module.push(item.ident.to_string());
        // A declaration alone makes the module known, even if it imports nothing.
        self.imports.insert(Import { importer: self.current_module.clone(), target: Vec::new() });
        visit::visit_item_mod(self, item);
        self.current_module.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add_path(&path.segments.iter().map(|segment| segment.ident.to_string()).collect::<Vec<_>>());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, invocation: &syn::Macro) {
        self.visit_path(&invocation.path);
        self.add_token_paths(invocation.tokens.clone());
    }

    fn visit_meta_list(&mut self, list: &syn::MetaList) {
        self.add_token_paths(list.tokens.clone());
    }
}

/// `sources` maps each file's path in `src/` to its content.
fn find_violations(sources: &BTreeMap<String, String>) -> BTreeSet<String> {
    let mut collector = ImportCollector::default();
    for (file, text) in sources {
        let segments = file.trim_end_matches(".rs").split('/');
        collector.current_module =
            segments.filter(|name| !["mod", "lib", "main"].contains(name)).map(str::to_owned).collect();
        collector.visit_file(&syn::parse_file(text).unwrap());
    }
    let find_layer = |name: &String| LAYERS.iter().position(|layer| layer == name);
    let mut violations = BTreeSet::new();
    let mut sibling_edges = BTreeSet::new();
    for Import { importer, target } in &collector.imports {
        let Some(module) = importer.first() else { continue };
        let Some(layer) = find_layer(module) else {
            violations.insert(format!("{module} is not in LAYERS"));
            continue;
        };
        if target.first().and_then(find_layer).is_some_and(|target_layer| target_layer < layer) {
            violations.insert(format!("{} imports {}, of a higher layer", importer.join("::"), target.join("::")));
        }
        if let ([_, from, ..], [target_module, to, ..]) = (&importer[..], &target[..])
            && ACYCLIC_MODULES.contains(&module.as_str())
            && target_module == module
            && from != to
        {
            sibling_edges.insert((format!("{module}::{from}"), format!("{module}::{to}")));
        }
    }
    for (from, to) in &sibling_edges {
        if is_reachable(&sibling_edges, to, from) {
            violations.insert(format!("{from} imports {to}, in a cycle"));
        }
    }
    violations
}

fn is_reachable(edges: &BTreeSet<(String, String)>, start: &str, end: &str) -> bool {
    let mut visited = BTreeSet::new();
    let mut pending = vec![start];
    while let Some(module) = pending.pop() {
        if visited.insert(module) {
            pending.extend(edges.iter().filter(|(from, _)| from == module).map(|(_, to)| to.as_str()));
        }
    }
    visited.contains(end)
}

fn read_sources() -> BTreeMap<String, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut sources = BTreeMap::new();
    for entry in walkdir::WalkDir::new(&root) {
        let path = entry.unwrap().into_path();
        if path.extension().is_some_and(|extension| extension == "rs") {
            sources.insert(path.strip_prefix(&root).unwrap().display().to_string(), fs::read_to_string(&path).unwrap());
        }
    }
    sources
}

#[test]
fn imports_follow_the_layers_and_form_no_cycle() {
    let violations = find_violations(&read_sources());
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn each_kind_of_violation_is_detected() {
    let upward = "object::id imports cli::main, of a higher layer";
    for (file, text, expected) in [
        ("object/id.rs", "use crate::{error::InputError, cli::{main as run}};", upward),
        ("object/id.rs", "fn run() { super::super::cli::main(); }", upward),
        ("object/id.rs", "fn run() { json!({\"a\": crate::cli::main()}); }", upward),
        ("object/id.rs", "#[arg(value_parser = crate::cli::main)] struct Flag;", upward),
        ("lib.rs", "mod extra;", "extra is not in LAYERS"),
        ("plan/c/inner.rs", "use super::super::a::A;", "plan::c imports plan::a, in a cycle"),
    ] {
        let files = [("plan/a.rs", "use super::b;"), ("plan/b/mod.rs", "use crate::plan::c::C;"), (file, text)];
        let violations = find_violations(&files.map(|(file, text)| (file.to_owned(), text.to_owned())).into());
        assert!(violations.contains(expected), "{text}: {violations:?}");
    }
}
