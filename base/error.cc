#include "base/error.h"

#include <cerrno>
#include <system_error>

namespace gradbus {

std::string DescribeErrno(int error) { return std::generic_category().message(error); }

void ThrowSystemError(int error, std::string_view action) {
  const char* fix = nullptr;
  switch (error) {
    case EMFILE:
    case ENFILE:
      fix = "raise the limit on open files (ulimit -n)";
      break;
    case ENOMEM:
    case ENOSPC:
    case EFBIG:
      fix = "ask for less, or raise the memory limit";
      break;
    default:
      Throw(ErrorCode::kInternal, "cannot {}: {}", action, DescribeErrno(error));
  }
  Throw(ErrorCode::kResourceExhausted, "cannot {}: {}; {}", action, DescribeErrno(error), fix);
}

}  // namespace gradbus
