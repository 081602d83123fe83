// Keeps a process from exiting with code 0 if an operation has failed and nobody has heard of it.
#pragma once

#include <string_view>

#include "client/include/gradbus.h"

namespace gradbus::client {

// Has the exit look for failed and unfinished operations of `group`, until ForgetAtExit().
void CheckAtExit(gradbus_group& group);
// Has an exit with code 0 first wait for the operations of `group`.
void WaitAtExit(gradbus_group& group);
void ForgetAtExit(gradbus_group& group);

// Has an exit with code 0 print `message` and end with GRADBUS_EXIT_UNREPORTED_FAILURE instead.
void FailAtExit(std::string_view message);
// Undoes FailAtExit(), for tests that drop failures on purpose.
void ClearFailureAtExit();

}  // namespace gradbus::client
