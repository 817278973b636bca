//! What start-up leaves in the daemon's memory.

#![allow(unsafe_code)]

use nix::libc;

pub fn give_back() {
    // Loading the probes parses the kernel's BTF, and glibc would keep those megabytes for ever.
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and frees nothing that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
    // Most of the program has run for the last time. What runs again is mapped again, from the cache.
    for (start, end) in unwritten_segments().unwrap_or_default() {
        // SAFETY: these pages are never written, so the file has just what they had.
        unsafe { libc::madvise(start as *mut libc::c_void, end - start, libc::MADV_DONTNEED) };
    }
}

/// The program's mappings up to its code. Those after it have been relocated, though they may be
/// read-only by now.
fn unwritten_segments() -> Option<Vec<(usize, usize)>> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let segment = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let (start, end) = fields.first()?.split_once('-')?;
        let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
        Some(((start?, end?), fields.get(4)?.parse::<u64>().ok()?, fields.get(1)?.contains('w')))
    };
    let segments: Vec<_> = maps.lines().map(segment).collect::<Option<_>>()?;
    let here = give_back as fn() as usize;
    let code = segments.iter().position(|((start, end), ..)| (*start..*end).contains(&here))?;
    let own = segments[..=code].iter().rev().take_while(|it| it.1 == segments[code].1 && !it.2);
    Some(own.map(|it| it.0).collect())
}
