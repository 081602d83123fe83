// Reductions whose results fit although parts of them overflow, each with its right value.
#pragma once

#include <functional>
#include <memory>

#include "tests/support/random_ops.h"

namespace gradbus::test {

// Runs one rank's part in every case that suits the group. Most need four ranks.
void RunOverflowCases(Group& group,
                      const std::function<std::unique_ptr<Memory>(size_t bytes)>& allocate);

}  // namespace gradbus::test
