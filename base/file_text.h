// Reads and writes small files. The library uses no C++ streams, whose locales would add half to
// its size.
#pragma once

#include <fcntl.h>

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "base/unique_fd.h"

namespace gradbus {

// Returns what the file holds, or as much of it as can be read.
inline std::string ReadFileText(const std::string& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> block{};
  for (ssize_t size = 0;
       (size = TEMP_FAILURE_RETRY(read(file.get(), block.data(), block.size()))) > 0;)
    text.append(block.data(), size);
  return text;
}

// Returns the parts of the file, each of which ends at `separator` or at the end.
inline std::vector<std::string> ReadFileParts(const std::string& path, char separator) {
  const std::string text = ReadFileText(path);
  std::vector<std::string> parts;
  for (size_t begin = 0; begin < text.size(); begin += parts.back().size() + 1)
    parts.push_back(text.substr(begin, text.find(separator, begin) - begin));
  return parts;
}

// Makes `text` the whole of a file that only this user can read. Returns false if it cannot.
inline bool WriteFileText(const std::string& path, std::string_view text) {
  const UniqueFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  return file && write(file.get(), text.data(), text.size()) == std::ssize(text);
}

}  // namespace gradbus
