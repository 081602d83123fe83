// Replaces the C++ runtime's handler in libgradbus.so, whose demangler is 4% of the library's size.
#include <cstdio>
#include <cstdlib>
#include <exception>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
void __gnu_cxx::__verbose_terminate_handler() {
  try {
    if (const std::exception_ptr error = std::current_exception()) std::rethrow_exception(error);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "gradbus: the library has failed: %s\n", error.what());
  } catch (...) {  // NOLINT(bugprone-empty-catch): it has no message.
  }
  std::abort();
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
