#pragma once

#include <link.h>

#include <span>
#include <string>
#include <string_view>

namespace gradbus::client {

// Redirects the calls that one loaded shared library makes to other libraries, by rewriting the
// function pointers that it calls through. It changes no code, and no other library's calls.
class CallRedirection {
 public:
  // Opens `library`, which then stays loaded for good. Throws unless it is loaded already.
  explicit CallRedirection(const char* library);

  const std::string& name() const { return name_; }

  // Returns the function that the library calls under this name, or null if it imports none.
  void* Imported(const char* symbol) const;
  // Rewrites the dynamic linker's entries for an imported function. Throws if the system forbids
  // it.
  void RedirectImport(const char* symbol, void* replacement) const;

  // Rewrites the library's variables that point to `function`, for one that it has looked up by
  // itself. Returns whether there were any.
  bool RedirectVariables(void* function, void* replacement) const;

 private:
  template <class Callback>
  void ForEachSlot(std::string_view symbol, Callback callback) const;
  // Returns whether `address` lies in one of the library's segments of this type.
  bool InSegment(uint32_t type, uintptr_t address) const;

  const std::string name_;
  void* handle_ = nullptr;
  link_map* map_ = nullptr;
  std::span<const ElfW(Phdr)> segments_;
};

}  // namespace gradbus::client
