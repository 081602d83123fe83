#pragma once

#include <string>
#include <string_view>

namespace gradbus {

// Returns a path that a user has typed, with a leading ~ or ~USER replaced by that home folder.
// Throws kInvalidArgument if there is no such home, or if the path has a variable such as $HOME.
std::string ExpandHome(std::string_view path);

}  // namespace gradbus
