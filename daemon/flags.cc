#include "daemon/flags.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <string>
#include <vector>

#include "base/user_path.h"
#include "base/version.h"
#include "config/file.h"
#include "config/values.h"

namespace gradbus {
namespace {

void Define(CLI::App& app, const config::Key& key, config::Layer& layer) {
  const std::string flag = fmt::format("--{}", key.name);
  const std::string help(key.help);
  CLI::Option* option = key.is_switch() ? app.add_flag(flag)->description(help)->expected(0, 1)
                                        : app.add_option(flag)
                                              ->description(help)
                                              ->type_name(std::string(key.type))
                                              ->default_str(std::string(key.fallback));
  option->group(std::string(key.section))->each([&key, &layer](const std::string& text) {
    layer.entries.push_back({std::string(key.name), text, fmt::format("--{}", key.name)});
  });
}

std::string Stray(const std::string& word) {
  std::vector<std::string_view> names = {"config", "private", "dry-run", "version", "help"};
  for (const config::Key& key : config::Keys()) names.push_back(key.name);
  const std::string name = word.substr(0, word.find('='));
  return fmt::format("{:?} is no flag; did you mean --{}?", name,
                     config::Nearest(CLI::detail::trim_copy(name, "-"), names));
}

}  // namespace

std::variant<Flags, int> ParseFlags(int argc, char** argv) {
  CLI::App app("Reduces the gradients of every training process on this node.", "gradbusd");
  app.footer(
      "Each flag of a section is also a key of the config file, and a variable: --chunk-size is "
      "chunk-size and GRADBUS_CHUNK_SIZE. Flags override variables, which override the file. "
      "A flag without a type is a switch, which may be followed by true or false.\n"
      "SIGHUP reloads the file, SIGTERM drains and then exits, and SIGINT exits at once.");
  app.allow_extras()->option_defaults()->ignore_case();
  app.set_version_flag("--version", kVersion);
  Flags flags;
  std::string file;
  app.add_option("--config", file,
                 fmt::format("The YAML file; by default {}, if there is one", config::kSystemFile))
      ->envname("GRADBUS_CONFIG")
      ->type_name("PATH");
  for (const config::Key& key : config::Keys()) Define(app, key, flags.settings);
  app.add_flag("--private", flags.is_private,
               "Serve this user alone, in the background, and exit when idle")
      ->needs("--socket");
  app.add_flag("--dry-run", flags.dry_run,
               "Check that a daemon could start with these settings, and exit");
  try {
    app.parse(argc, argv);
    if (!app.remaining().empty()) throw CLI::ValidationError(Stray(app.remaining().front()));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (!file.empty()) {
    flags.file = {std::filesystem::absolute(ExpandHome(file))};
  } else if (!flags.is_private) {
    flags.file = {config::kSystemFile, /*optional=*/true};
  }
  return flags;
}

}  // namespace gradbus
