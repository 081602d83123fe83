// Tables of functions from a library that is loaded at run time. A table is an X-macro of names.
// NVIDIA's headers rename functions to their current version, so the table follows suit.
#pragma once

#include <dlfcn.h>

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names.
#define GRADBUS_DECLARE_FUNCTION(name) decltype(&::name) name = nullptr;
#define GRADBUS_SYMBOL_TEXT(name) #name
// For a constructor with `library` in scope, of a struct that derives from Symbols.
#define GRADBUS_FIND_FUNCTION(name) Find(library, GRADBUS_SYMBOL_TEXT(name), name);
// NOLINTEND(bugprone-macro-parentheses)

namespace gradbus {

struct Symbols {
  template <class Function>
  void Find(void* library, const char* symbol, Function& function) {
    function = reinterpret_cast<Function>(dlsym(library, symbol));
    if (function == nullptr) missing = symbol;
  }

  const char* missing = nullptr;  // The name of a function that the library lacks, if any.
};

}  // namespace gradbus
