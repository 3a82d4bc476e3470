// Parses the command line into the command to run and plain structs of its options.
#pragma once

#include <string>
#include <vector>

#include "bench/bench.h"
#include "core/status.h"
#include "launch/generate.h"
#include "launch/plan.h"
#include "launch/serve.h"
#include "runtime/inspect/inspect.h"

namespace moiety {

enum class Subcommand { kPrint, kServe, kGenerate, kBench, kInspect, kPlan, kCheck };

struct CommandLine {
  Subcommand command = Subcommand::kPrint;
  std::string text;  // To print: the help or the version.
  EngineOptions engine;
  ServeOptions serve;
  GenerateOptions generate;
  BenchOptions bench;
  InspectOptions inspect;
  PlanOptions plan;

  bool needs_ranks() const {
    return command == Subcommand::kServe || command == Subcommand::kGenerate || command == Subcommand::kBench ||
           command == Subcommand::kCheck;
  }
};

StatusOr<CommandLine> ParseCommandLine(std::vector<std::string> arguments);

}  // namespace moiety
