// AddressSanitizer ends a program in which another library comes before its runtime, lest that one
// replace malloc. The shim replaces nothing that it watches. `membroker run` also says so in
// ASAN_OPTIONS, for a program that has default options of its own, but launchers often overwrite
// that variable.
[[gnu::visibility("default")]] const char* AsanDefaultOptions() __asm__("__asan_default_options");
const char* AsanDefaultOptions() { return "verify_asan_link_order=0"; }
