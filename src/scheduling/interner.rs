//! Interns the strings and toleration lists that many pods have in common, to reduce memory use.

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
};

use super::pod_message::TolerationMessage;
use crate::toleration::Toleration;

#[derive(Debug, Default)]
pub struct Interner {
    strings: HashSet<Rc<str>>,
    toleration_lists: HashMap<Vec<TolerationMessage>, Rc<[Toleration]>>,
}

impl Interner {
    pub(super) fn intern_string(&mut self, text: &str) -> Rc<str> {
        if let Some(shared) = self.strings.get(text) {
            return shared.clone();
        }
        let shared: Rc<str> = text.into();
        self.strings.insert(shared.clone());
        shared
    }

    pub(super) fn intern_tolerations(&mut self, messages: Vec<TolerationMessage>) -> Rc<[Toleration]> {
        let entry = self.toleration_lists.entry(messages);
        entry.or_insert_with_key(|messages| TolerationMessage::to_tolerations(messages).into()).clone()
    }

    /// Drops the values that no pod references any more.
    pub fn remove_unused_values(&mut self) {
        self.strings.retain(|text| Rc::strong_count(text) > 1);
        self.toleration_lists.retain(|_, list| Rc::strong_count(list) > 1);
    }
}
