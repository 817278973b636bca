//! Keeps a static build from loading the host's name service modules, which are made for another
//! version of the C library and can crash it.

use std::ffi::{c_char, c_int};

#[expect(unsafe_code, reason = "glibc has no other way to override nsswitch.conf")]
pub fn use_built_in_modules() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, modules: *const c_char) -> c_int;
    }
    if !cfg!(target_feature = "crt-static") {
        return;
    }
    for (database, modules) in [
        (c"hosts", c"files dns"),
        (c"passwd", c"files"),
        (c"group", c"files"),
        (c"services", c"files"),
    ] {
        // SAFETY: both are C strings that live for ever, and no other thread runs yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), modules.as_ptr()) };
    }
}
