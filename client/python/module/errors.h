// Turns the library's statuses into the exceptions of gradbus._errors.
#pragma once

#include <gradbus.h>

#include <array>
#include <span>

#include "client/python/module/python.h"

namespace gradbus::python {

// Returns the exception for this thread's last error.
inline Ref LastError(int status) {
  std::array<int, GRADBUS_MAX_LISTED_RANKS> ranks{};
  const size_t count = gradbus_last_error_ranks(ranks.data());
  const uint32_t touched = gradbus_last_error_touched();
  const Ref message = ToPython(gradbus_last_error());
  return Call(Import("gradbus._errors", "error_of"), status, message,
              TupleOf(std::span(ranks).first(count)), touched);
}

// Raises for an error. Otherwise returns whether the call is done rather than pending.
inline bool Check(int status) {
  if (status > GRADBUS_PENDING) Raise(LastError(status));
  return status == GRADBUS_OK;
}

}  // namespace gradbus::python
