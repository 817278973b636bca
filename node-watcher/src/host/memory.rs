//! The daemon's own heap.

#![allow(unsafe_code)]

/// Loading the probes parses the kernel's BTF, and glibc would keep those megabytes for ever.
pub fn give_back() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and frees nothing that is in use.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
