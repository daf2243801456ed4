//! SHA-256 digests in the three lengths that this program stores.

use sha2::{Digest, Sha256};

/// Returns the first 8 bytes of the SHA-256 of `bytes`, big-endian. The type is `u64` because every release parses
/// the digests in `rivals.json` as `u64`.
pub fn compute_hash(bytes: impl AsRef<[u8]>) -> u64 {
    Sha256::digest(bytes).iter().take(8).fold(0, |prefix, byte| (prefix << 8) | u64::from(*byte))
}

pub fn compute_sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Returns the first 12 hex digits of the SHA-256 of `bytes`, enough to distinguish revisions of an object or bundle.
pub fn compute_short_digest(bytes: impl AsRef<[u8]>) -> String {
    let mut digest = compute_sha256(bytes);
    digest.truncate(12);
    digest
}
