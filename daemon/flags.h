#pragma once

#include <variant>

#include "config/store.h"

namespace gradbus {

struct Flags {
  config::Store::File file;
  config::Layer settings = {config::Source::kFlag, {}, ""};
  bool is_private = false;
};

// Or else the exit code, once it has printed the help or a complaint.
std::variant<Flags, int> ParseFlags(int argc, char** argv);

}  // namespace gradbus
