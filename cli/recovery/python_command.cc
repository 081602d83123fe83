#include "cli/recovery/python_command.h"

#include <fmt/format.h>

#include <filesystem>

#include "cli/exit_code.h"

namespace gradbus::cli {
namespace {

// Makes separate words of the option at `letter` of a word, what precedes it, and its value.
// Returns the option's new place.
size_t SplitWord(std::vector<std::string>& command, size_t place, size_t letter) {
  const std::string word = command[place];
  std::vector<std::string> parts = {std::string{'-', word[letter]}};
  if (letter + 1 < word.size()) parts.push_back(word.substr(letter + 1));
  if (letter > 1) parts.insert(parts.begin(), word.substr(0, letter));
  command.insert(command.erase(command.begin() + static_cast<ptrdiff_t>(place)), parts.begin(),
                 parts.end());
  return letter > 1 ? place + 1 : place;
}

}  // namespace

std::vector<std::string> WithSpareSupport(std::vector<std::string> command) {
  const auto refuse = [&] {
    return Failure(kBadInput, fmt::format("--spares needs a command such as python train.py or "
                                          "python -m train, but it begins with {:?}; change it, or "
                                          "leave --spares out",
                                          command[0]));
  };
  if (!std::filesystem::path(command[0]).filename().string().starts_with("python")) throw refuse();
  // Python's own options come first, and some may share one word, as in -um.
  size_t program = 1;
  for (; program < command.size() && command[program].starts_with('-'); ++program) {
    const std::string word = command[program];
    if (word == "-") throw refuse();
    if (word == "--check-hash-based-pycs") ++program;
    const size_t letter = word.starts_with("--") ? std::string::npos : word.find_first_of("cmWX");
    if (letter == std::string::npos) continue;
    const bool has_value = letter + 1 < word.size();
    if (word[letter] == 'W' || word[letter] == 'X') {
      if (!has_value) ++program;
      continue;
    }
    if (!has_value && program + 1 == command.size()) throw refuse();
    program = SplitWord(command, program, letter);
    break;
  }
  if (program >= command.size()) throw refuse();
  command.insert(command.begin() + static_cast<ptrdiff_t>(program), {"-m", "gradbus._spares"});
  return command;
}

}  // namespace gradbus::cli
