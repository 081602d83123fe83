#include "client/gpu/call_redirection.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <utility>

#include "base/error.h"

namespace gradbus::client {
namespace {

uint64_t DynamicValue(const link_map& map, int64_t tag) {
  for (const ElfW(Dyn)* entry = map.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

// Returns a table of the dynamic section, whose addresses the dynamic linker has made absolute.
template <class T>
const T* DynamicTable(const link_map& map, int64_t tag) {
  return std::bit_cast<const T*>(DynamicValue(map, tag));
}

// Replaces each word that equals `function`. Sanitizers are off, since it reads the padding between
// another library's variables, and variables that the library's threads write.
[[gnu::no_sanitize("address", "thread")]] bool ReplaceWords(void** word, void** end, void* function,
                                                            void* replacement) {
  bool found = false;
  for (; word < end; ++word) {
    if (__atomic_load_n(word, __ATOMIC_RELAXED) != function) continue;
    __atomic_store_n(word, replacement, __ATOMIC_RELEASE);
    found = true;
  }
  return found;
}

}  // namespace

CallRedirection::CallRedirection(const char* library)
    : name_(library), handle_(dlopen(library, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE)) {
  if (handle_ == nullptr || dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map_)) != 0) {
    Throw(ErrorCode::kInvalidArgument, "this process has not loaded {:?}; load it first", name_);
  }
  dl_iterate_phdr(
      [](dl_phdr_info* loaded, size_t /*size*/, void* self) {
        auto& redirection = *static_cast<CallRedirection*>(self);
        if (loaded->dlpi_addr != redirection.map_->l_addr) return 0;
        redirection.segments_ = {loaded->dlpi_phdr, loaded->dlpi_phnum};
        return 1;
      },
      this);
}

bool CallRedirection::InSegment(uint32_t type, uintptr_t address) const {
  return std::ranges::any_of(segments_, [&](const ElfW(Phdr) & segment) {
    return segment.p_type == type && address - (map_->l_addr + segment.p_vaddr) < segment.p_memsz;
  });
}

// Visits the function's relocated pointers: one for calls, and one for each use of its address.
template <class Callback>
void CallRedirection::ForEachSlot(std::string_view symbol, Callback callback) const {
  const auto* symbols = DynamicTable<ElfW(Sym)>(*map_, DT_SYMTAB);
  const char* names = DynamicTable<char>(*map_, DT_STRTAB);
  for (const auto& [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    const std::span relocations(DynamicTable<ElfW(Rela)>(*map_, table),
                                DynamicValue(*map_, size) / sizeof(ElfW(Rela)));
    for (const ElfW(Rela) & relocation : relocations) {
      if (symbol != names + symbols[ELF64_R_SYM(relocation.r_info)].st_name) continue;
      callback(std::bit_cast<void**>(map_->l_addr + relocation.r_offset));
    }
  }
}

void* CallRedirection::Imported(const char* symbol) const {
  void* function = nullptr;
  ForEachSlot(symbol, [&](void** slot) { function = *slot; });
  if (!InSegment(PT_LOAD, std::bit_cast<uintptr_t>(function))) return function;
  // The slot is bound lazily, and still points to the library's own stub.
  function = dlsym(RTLD_DEFAULT, symbol);
  return function != nullptr ? function : dlsym(handle_, symbol);
}

void CallRedirection::RedirectImport(const char* symbol, void* replacement) const {
  ForEachSlot(symbol, [&](void** slot) {
    const uintptr_t page_bytes = getpagesize();
    const uintptr_t page = std::bit_cast<uintptr_t>(slot) / page_bytes * page_bytes;
    // The dynamic linker protects the pages that end within this segment.
    const bool read_only = InSegment(PT_GNU_RELRO, page + page_bytes - 1);
    if (read_only &&
        mprotect(std::bit_cast<void*>(page), page_bytes, PROT_READ | PROT_WRITE) != 0) {
      ThrowSystemError(errno, fmt::format("redirect the calls of {} in {:?}", symbol, name_));
    }
    __atomic_store_n(slot, replacement, __ATOMIC_RELEASE);
    if (read_only) mprotect(std::bit_cast<void*>(page), page_bytes, PROT_READ);
  });
}

bool CallRedirection::RedirectVariables(void* function, void* replacement) const {
  bool found = false;
  for (const ElfW(Phdr) & segment : segments_) {
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) == 0) continue;
    const uintptr_t end = map_->l_addr + segment.p_vaddr + segment.p_memsz;
    uintptr_t begin = (end - segment.p_memsz + sizeof(void*) - 1) / sizeof(void*) * sizeof(void*);
    while (begin < end && InSegment(PT_GNU_RELRO, begin)) begin += sizeof(void*);
    found |= ReplaceWords(std::bit_cast<void**>(begin), std::bit_cast<void**>(end), function,
                          replacement);
  }
  return found;
}

}  // namespace gradbus::client
