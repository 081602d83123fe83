#pragma once

#include <variant>

#include "config/store.h"

namespace gradbus {

struct Flags {
  config::Store::File file;
  config::Layer settings = {config::Source::kFlag, {}, ""};
  bool is_private = false;
  bool dry_run = false;
};

// Returns the flags, or else an exit code after it has printed the help or an error.
std::variant<Flags, int> ParseFlags(int argc, char** argv);

}  // namespace gradbus
