// AddressSanitizer ends a program in which another library comes before its runtime, lest that one
// replace malloc. The shim replaces nothing that it watches. `membroker run` also says so in
// ASAN_OPTIONS, for a program that has default options of its own, but launchers often overwrite
// that variable.
[[gnu::visibility("default")]] const char* AsanDefaultOptions() __asm__("__asan_default_options");
// The second option keeps its leak check from guessing the bounds of the agent's thread-local
// variables, which it now and then gets wrong and crashes on.
const char* AsanDefaultOptions() { return "verify_asan_link_order=0:intercept_tls_get_addr=0"; }
