// Shell completion. The shells' scripts only pass the words on to `gradbus complete`.
#pragma once

#include <CLI/CLI.hpp>
#include <map>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "config/keys.h"

namespace gradbus::cli {

// Returns each shell's script. Where `gradbus complete` has no candidate, the shell offers files.
inline std::map<std::string, const char*> CompletionScripts() {
  return {
      {"bash", R"(_gradbus() {
  mapfile -t COMPREPLY < <(gradbus complete -- "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _gradbus gradbus
)"},
      {"zsh", R"zsh(_gradbus() {
  local -a found=(${(f)"$(gradbus complete -- "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if (($#found)); then compadd -a found; else _files; fi
}
compdef _gradbus gradbus
)zsh"},
  };
}

// Returns the subcommand that the last of `words` belongs to, or null if it is an option's value.
inline const CLI::App* CommandOf(const CLI::App& app, const std::vector<std::string>& words) {
  const CLI::App* command = &app;
  bool value_due = false;
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    if (std::exchange(value_due, false)) continue;
    if (const CLI::App* next = command->get_subcommand_no_throw(words[i])) command = next;
    for (const CLI::App* level = command; level != nullptr; level = level->get_parent()) {
      const CLI::Option* option = level->get_option_no_throw(words[i]);
      value_due |= option != nullptr && option->nonpositional() && option->get_expected_min() > 0;
    }
  }
  return value_due ? nullptr : command;
}

// Returns a command's possible operands. Jobs are listed by number, since a shell might run a name.
inline std::vector<std::string> Operands(const CLI::App& command, const CommonOptions& common) {
  if (command.get_option_no_throw("job") != nullptr) return JobNumbers(common);
  std::vector<std::string> candidates;
  if (command.get_option_no_throw("key") != nullptr) {
    for (const config::Key& key : config::Keys()) {
      if (command.get_name() == "get" || key.applies == config::Key::Applies::kAtOnce)
        candidates.emplace_back(key.name);
    }
  } else if (command.get_option_no_throw("shell") != nullptr) {
    for (const auto& [shell, script] : CompletionScripts()) candidates.push_back(shell);
  } else {
    for (const CLI::App* next : command.get_subcommands(nullptr)) {
      if (!next->get_group().empty()) candidates.push_back(next->get_name());
    }
  }
  return candidates;
}

// Returns the completions of the last of `words`.
inline std::vector<std::string> Candidates(const CLI::App& app, const CommonOptions& common,
                                           const std::vector<std::string>& words) {
  const CLI::App* command = CommandOf(app, words);
  if (command == nullptr) return {};
  const std::string prefix = words.empty() ? "" : words.back();
  std::vector<std::string> candidates;
  if (prefix.starts_with('-')) {
    for (const CLI::App* level : {command, &app}) {
      for (const CLI::Option* option : level->get_options()) {
        for (const std::string& name : option->get_lnames()) candidates.push_back("--" + name);
      }
    }
  } else {
    candidates = Operands(*command, common);
  }
  std::erase_if(candidates,
                [&](const std::string& candidate) { return !candidate.starts_with(prefix); });
  return candidates;
}

}  // namespace gradbus::cli
