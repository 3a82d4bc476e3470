#include "launch/command_line.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "core/text.h"
#include "launch/speculative_config.h"
#include "runtime/balance/flags.h"
#include "runtime/options/drafts.h"

namespace moiety {
namespace {

constexpr double kLargestInt = std::numeric_limits<int>::max();
constexpr double kCheckRankTimeout = 20;  // So that a check which gets stuck still ends within a minute.

CLI::Validator Between(double least, double greatest) {
  const std::string wanted =
      greatest >= kLargestInt ? absl::StrCat("at least ", least) : absl::StrCat("between ", least, " and ", greatest);
  const auto check = [=](const std::string& text) {
    double value = 0;
    if (!absl::SimpleAtod(text, &value)) return absl::StrCat(Quoted(text), " is not a number");
    if (value > greatest && greatest >= kLargestInt) return absl::StrCat(text, " is too large");
    return value >= least && value <= greatest ? "" : absl::StrCat("must be ", wanted, ", not ", text);
  };
  return {check, ""};
}

// Rewrites 010, 1e2 and, as vLLM reads them, 32k (32,000) and 32K (32,768) as plain decimals.
std::string Decimal(std::string& text) {
  constexpr std::string_view kSuffixes = "kKmMgG";
  constexpr std::array<double, 7> kFactors = {1e3, 0x1p10, 1e6, 0x1p20, 1e9, 0x1p30, 1};
  const size_t suffix = std::min(text.empty() ? kSuffixes.size() : kSuffixes.find(text.back()), kSuffixes.size());
  double value = 0;
  if (!absl::SimpleAtod(text.substr(0, text.size() - (suffix < kSuffixes.size() ? 1 : 0)), &value) ||
      !std::isfinite(value)) {
    return absl::StrCat(Quoted(text), " is not a number");
  }
  value *= kFactors[suffix];
  if (std::abs(value - std::round(value)) > 1e-6) return absl::StrCat(Quoted(text), " is not a whole number");
  text = absl::StrFormat("%.0f", value);
  return "";
}

CLI::Option* Whole(CLI::Option* option, double least, double greatest) {
  return option->transform(CLI::Validator(Decimal, ""))->check(Between(least, greatest))->type_name("N");
}

CLI::Option* AddCount(CLI::App& app, const std::string& flag, int& value, const std::string& help, double least = 1,
                      double greatest = kLargestInt) {
  return Whole(app.add_option(flag, value, help), least, greatest);
}

CLI::Option* AddPath(CLI::App& app, const std::string& flag, std::string& value, const std::string& help,
                     const std::string& kind = "FILE") {
  const auto check = [](const std::string& text) { return std::string(text.empty() ? "the path is empty" : ""); };
  return app.add_option(flag, value, help)->check(CLI::Validator(check, ""))->type_name(kind);
}

// Adds a flag that takes one of `names`, and stores that name's position in `value`.
template <typename Choice>
void AddChoice(CLI::App& app, const std::string& flag, Choice& value, const std::vector<std::string>& names,
               const std::string& help) {
  const std::function<void(const std::string&)> store = [flag, &value, names](const std::string& name) {
    const auto found = std::find(names.begin(), names.end(), name);
    if (found == names.end()) {
      throw CLI::ValidationError(
          flag, absl::StrCat("must be ", absl::StrJoin(names, "|"), ", not ", Quoted(name), DidYouMean(name, names)));
    }
    value = static_cast<Choice>(found - names.begin());
  };
  app.add_option_function<std::string>(flag, store, help)->type_name(absl::StrJoin(names, "|"));
}

CLI::Option* AddWords(CLI::App& app, const std::string& flag, std::vector<std::string>& words,
                      const std::string& help) {
  return app.add_option(flag, words, help)->take_all();
}

void AddDeviceFlags(CLI::App& app, EngineOptions& engine) {
  AddChoice(app, "--device", engine.device, {"auto", "cuda", "cpu"}, "auto: a GPU if there is one");
  AddChoice(app, "--kernels", engine.portable_kernels, {"auto", "portable"},
            "portable: those for any GPU, on Hopper too");
  app.add_flag("--deterministic", engine.deterministic, "A request's bits depend on neither batch nor placement");
}

void AddModelFlags(CLI::App& app, EngineOptions& engine) {
  app.option_defaults()->group("Model");
  AddPath(app, "--model", engine.model, "A Hugging Face model folder", "DIR")->required();
  app.add_option("--hf-overrides", engine.hf_overrides, "Merged over config.json")->type_name("JSON");
  AddChoice(app, "--load-format", engine.dummy_weights, {"auto", "dummy"}, "dummy: random weights from config.json");
  AddDeviceFlags(app, engine);
  AddChoice(app, "--dtype", engine.dtype, {"auto", "bfloat16", "float32"}, "float32 is for exact checks on the CPU");
  AddChoice(app, "--quantization", engine.quantise_to_fp8, {"auto", "fp8"}, "fp8: quantise floats as they load");
  app.add_flag("--fp8-activations", engine.fp8_activations, "Round the inputs of FP8 weights to FP8 in large steps");
  app.add_flag("--disable-weight-compression", engine.disable_weight_compression,
               "Store BF16 weights on a GPU in 16 bits, instead of exactly in about 12");
  AddChoice(app, "--kv-cache-dtype", engine.fp8_kv_cache, {"auto", "fp8"}, "fp8: round keys and values to FP8");
  app.add_flag("--enforce-eager", engine.enforce_eager, "Capture no CUDA graphs");
  AddCount(app, "--threads", engine.threads, "CPU threads of each rank", 1, 4096);
}

void AddParallelFlags(CLI::App& app, EngineOptions& engine) {
  app.option_defaults()->group("Ranks");
  AddCount(app, "--tensor-parallel-size", engine.tensor_parallel_size, "Default: all ranks", 1, 1 << 15);
  AddCount(app, "--data-parallel-size", engine.data_parallel_size, "Groups of ranks that each run their own requests",
           1, 1 << 15);
  app.add_flag("--enable-expert-parallel", engine.enable_expert_parallel, "Spread whole experts over all ranks");
  AddChoice(app, "--expert-exchange", engine.expert_exchange, {"auto", "allgather", "alltoall"},
            "alltoall sends tokens to experts even with one group; allgather never uses peer memory");
  app.add_flag("--disable-custom-all-reduce", engine.disable_custom_all_reduce, "Use NCCL alone, and no peer memory");
  app.add_option("--rank-timeout", engine.rank_timeout, "A rank silent for this long ends the job (60)")
      ->check(Between(0.1, 1e6))
      ->type_name("SECONDS");
}

void AddSchedulerFlags(CLI::App& app, EngineOptions& engine) {
  app.option_defaults()->group("Scheduling");
  AddCount(app, "--max-model-len", engine.max_model_len, "Prompt and generated tokens of a sample", 2, 1 << 24);
  AddCount(app, "--max-num-seqs", engine.max_num_seqs, "Running samples of a data-parallel group (256)", 1, 1 << 16);
  AddCount(app, "--max-num-batched-tokens", engine.max_num_batched_tokens, "Tokens in a step of a data-parallel group",
           1, 1 << 19);
  app.add_option("--gpu-memory-utilization", engine.gpu_memory_utilization, "The share of each GPU to use (0.9)")
      ->check(Between(0.001, 1))
      ->type_name("X");
  AddCount(app, "--num-gpu-blocks-override", engine.num_gpu_blocks_override,
           "KV pages of 16 tokens for each data-parallel group, on a GPU or the CPU", 1, 1 << 26);
  app.add_flag("--enable-prefix-caching,!--no-enable-prefix-caching", engine.enable_prefix_caching,
               "Share the pages of equal prefixes (on)");
}

void AddDraftFlags(CLI::App& app, EngineOptions& engine) {
  app.option_defaults()->group("Drafting");
  const std::function<void(const std::string&)> store = [&engine](const std::string& text) {
    const Status read = ReadSpeculativeConfig(text, engine);
    if (!read.ok()) throw CLI::ValidationError("--speculative-config", std::string(read.message()));
  };
  CLI::Option* config = app.add_option_function<std::string>(
      "--speculative-config", store, R"({"method": "suffix" or "mtp", "num_speculative_tokens": N}; 0 for none)");
  AddCount(app, "--num-speculative-tokens", engine.num_speculative_tokens, "Short for the method \"mtp\" with N tokens",
           0, kMostDraftTokens)
      ->each([&engine](const std::string&) { engine.suffix_tokens = 0; })
      ->excludes(config->type_name("JSON"));
}

void AddLoraFlags(CLI::App& app, EngineOptions& engine) {
  app.option_defaults()->group("Adapters");
  const std::function<void(const std::vector<std::string>&)> store = [&engine](const std::vector<std::string>& words) {
    for (const std::string& word : words) {
      const size_t equals = word.find('=');
      if (equals == std::string::npos || equals == 0 || equals + 1 == word.size()) {
        throw CLI::ValidationError("--lora-modules", absl::StrCat("takes NAME=DIR, not ", Quoted(word)));
      }
      engine.lora_modules.push_back({word.substr(0, equals), word.substr(equals + 1)});
    }
  };
  app.add_option_function<std::vector<std::string>>("--lora-modules", store, "PEFT folders to load at start")
      ->take_all()
      ->type_name("NAME=DIR");
  app.add_flag("--fully-sharded-loras", engine.fully_sharded_loras, "Cut both factors across ranks");
  AddCount(app, "--max-loras", engine.max_loras, "Adapter slots on the device; 0 for none", 0, 1024);
  AddCount(app, "--max-lora-rank", engine.max_lora_rank, "The LoRA rank that an adapter slot has room for");
  AddCount(app, "--max-cpu-loras", engine.max_cpu_loras, "Names that the host cache may hold");
  Whole(app.add_option("--max-cpu-lora-bytes", engine.max_cpu_lora_bytes,
                       "Host memory that loaded adapters may take (a quarter of the host's)"),
        1, 1e15);
  AddWords(app, "--lora-target-modules", engine.lora_target_modules, "The modules that an adapter slot has room for")
      ->delimiter(',')
      ->type_name("NAME");
}

void AddBalanceFlags(CLI::App& app, EngineOptions& engine) {
  app.option_defaults()->group("Balancing");
  app.add_flag("--enable-eplb", engine.enable_eplb, "Move experts between ranks to follow the load");
  AddCount(app, "--eplb-step-interval", engine.eplb_step_interval,
           absl::StrCat("Steps between plans (", kDefaultEplbStepInterval, ")"));
  AddCount(app, "--eplb-window-size", engine.eplb_window_size,
           absl::StrCat("Steps of load that a plan sees (", kDefaultEplbWindowSize, ")"));
  Whole(app.add_option("--eplb-move-bytes", engine.eplb_move_bytes,
                       absl::StrCat("What a rank may move in a step (", kDefaultEplbMoveBytes, ")")),
        1, 1e12);
  AddCount(app, "--eplb-groups", engine.eplb_groups, "Keep each of this many expert groups on one host");
  AddCount(app, "--num-redundant-experts", engine.num_redundant_experts, "Extra expert slots, for replicas", 0,
           1 << 15);
  AddPath(app, "--expert-map", engine.expert_map, "The placement to start from");
  app.add_flag("--mix-placement", engine.mix_placement, "Place shared experts like routed ones");
}

void AddEngineFlags(CLI::App& app, EngineOptions& engine) {
  AddModelFlags(app, engine);
  AddParallelFlags(app, engine);
  AddSchedulerFlags(app, engine);
  AddDraftFlags(app, engine);
  AddLoraFlags(app, engine);
  AddBalanceFlags(app, engine);
}

void AddInterfaceFlag(CLI::App& app, std::string& interface) {
  const auto check = [](const std::string& text) { return std::string(text.empty() ? "the name is empty" : ""); };
  app.add_option("--interface", interface, "Every host listens, and takes pushes, only on this network")
      ->check(CLI::Validator(check, ""))
      ->type_name("NAME|SUBNET");
}

void AddServeFlags(CLI::App& app, ServeOptions& serve) {
  ServerOptions& server = serve.server;
  app.add_option("--host", server.host, "The address to listen on (127.0.0.1)")->type_name("HOST");
  AddInterfaceFlag(app, serve.interface);
  AddCount(app, "--port", server.port, "0 picks a free one (50051)", 0, 65535);
  AddPath(app, "--ready-file", server.ready_file, "Holds host:port while requests are accepted");
  AddPath(app, "--api-key-file", server.api_key_file, "The key for generating");
  AddPath(app, "--admin-key-file", server.admin_key_file,
          "The key for every call; with no keys, only this user can push");
  app.add_flag("--insecure", server.insecure, "Listen beyond loopback without keys");
  AddPath(app, "--ssl-certfile", server.ssl_certfile, "Serve TLS with this PEM certificate chain");
  AddPath(app, "--ssl-keyfile", server.ssl_keyfile, "Its private key");
  AddPath(app, "--ssl-ca-certs", server.ssl_ca_certs, "Require client certificates that these sign");
  AddCount(app, "--max-queued-requests", serve.max_queued_requests, "Unfinished samples to accept (65536)");
  CLI::Option* metrics =
      AddCount(app, "--metrics-port", serve.metrics_port, "Serve Prometheus metrics; 0 picks a free one", 0, 65535);
  app.add_option("--metrics-host", serve.metrics_host, "The address for metrics (127.0.0.1)")
      ->type_name("HOST")
      ->needs(metrics);
}

void AddGenerateFlags(CLI::App& app, GenerateOptions& generate) {
  AddPath(app, "--input", generate.input, "Requests, one JSON object a line")->required();
  AddPath(app, "--output", generate.output, "Results, one JSON object a sample")->required();
  AddPath(app, "--report", generate.report, "Counts and memory, as JSON");
  CLI::Option* resume = app.add_flag("--resume", generate.resume, "Keep the output's results, and add the rest");
  app.add_flag("--overwrite", generate.overwrite, "Replace an existing output")->excludes(resume);
}

void AddBenchFlags(CLI::App& app, BenchOptions& bench) {
  app.add_option("kind", bench.kind, "What to time (decode)")
      ->type_name("decode|drafts|experts|attention|recurrence|balance");
  Whole(app.add_option("--batch-size", bench.batch_sizes, "A run for each")->take_all(), 1, 1 << 19);
  AddCount(app, "--input-len", bench.input_len, "Prompt tokens");
  AddCount(app, "--output-len", bench.output_len, "Generated tokens");
  AddCount(app, "--routed-len", bench.routed_len, "How many of them an untimed run repeats, to count their experts");
  AddWords(app, "--mix", bench.mixes, "A run for each: the adapters that requests take in turn");
  AddPath(app, "--output", bench.output, "For the figures as JSON; default: standard output");
}

void AddInspectFlags(CLI::App& app, InspectOptions& inspect) {
  AddCount(app, "--ranks", inspect.ranks, "The ranks to lay the model out on", 1, 1 << 15);
  app.add_flag("--json", inspect.json, "Print JSON");
  app.add_flag("--all-tensors", inspect.all_tensors, "A line for every tensor, rather than for each kind");
}

void AddPlanFlags(CLI::App& app, PlanOptions& plan) {
  AddPath(app, "--loads", plan.loads, "CSV with a row per MoE layer, or SGLang's JSON")->required();
  AddCount(app, "--ranks", plan.ranks, "Ranks to place experts on")->required();
  AddCount(app, "--slots", plan.slots, "Expert slots of a layer, over all ranks")->required();
  AddPath(app, "--output", plan.output, "The expert map to write")->required();
  AddCount(app, "--nodes", plan.nodes, "With --groups: keep each expert group on one node");
  AddCount(app, "--groups", plan.groups, "The model's expert groups");
  AddCount(app, "--num-shared-experts", plan.num_shared_experts, "The last columns of the loads", 0);
  app.add_flag("--shared-pool", plan.shared_pool, "Shared experts have another format: every rank keeps them all");
  AddPath(app, "--current", plan.current, "The map to start from, so that few experts move");
  const std::function<void(const double&)> store = [&plan](const double& target) { plan.target = target; };
  app.add_option_function<double>("--target", store, "Stop at this busiest rank / mean rank")->type_name("X");
  AddPath(app, "--heatmap", plan.heatmap, "An SVG of the ranks' loads to write");
}

void AddCheckFlags(CLI::App& app, CommandLine& line) {
  app.add_option("--host", line.serve.server.host, "As for serve (0.0.0.0 on several hosts)")->type_name("HOST");
  AddInterfaceFlag(app, line.serve.interface);
  AddDeviceFlags(app, line.engine);
  AddParallelFlags(app, line.engine);
  app.get_option("--rank-timeout")
      ->description(absl::StrCat("A rank silent for this long ends the check (", kCheckRankTimeout, ")"));
  app.preparse_callback([&line](size_t /*arguments*/) {
    line.serve.server.host.clear();
    line.engine.rank_timeout = kCheckRankTimeout;
  });
}

void Declare(CLI::App& app, CommandLine& line) {
  app.option_defaults()->take_last();
  app.get_formatter()->column_width(44);
  app.set_version_flag("--version", "moiety " MOIETY_VERSION);
  const auto add = [&](const char* name, Subcommand command, const char* help) -> CLI::App& {
    CLI::App& added = *app.add_subcommand(name, help);
    added.callback([&line, command] { line.command = command; });
    return added;
  };
  CLI::App& serve = add("serve", Subcommand::kServe, "Generate and take weights over gRPC");
  AddServeFlags(serve, line.serve);
  AddEngineFlags(serve, line.engine);
  CLI::App& generate = add("generate", Subcommand::kGenerate, "Run a file of requests");
  AddGenerateFlags(generate, line.generate);
  AddEngineFlags(generate, line.engine);
  CLI::App& inspect = add("inspect", Subcommand::kInspect, "Show a model, its adapters and their memory on each rank");
  AddInspectFlags(inspect, line.inspect);
  AddEngineFlags(inspect, line.inspect.engine);
  AddPlanFlags(add("plan", Subcommand::kPlan, "Make an expert map from loads"), line.plan);
  CLI::App& bench = add("bench", Subcommand::kBench, "Time the engine or one of its layers");
  AddBenchFlags(bench, line.bench);
  AddEngineFlags(bench, line.engine);
  AddCheckFlags(add("check", Subcommand::kCheck, "Try every link and collective of a job, with no model"), line);
  app.require_subcommand(0, 1);
}

// Accepts vLLM's spellings of a flag: underscores for dashes, -tp and -dp.
std::string Respell(std::string argument) {
  if (argument == "-tp") return "--tensor-parallel-size";
  if (argument == "-dp") return "--data-parallel-size";
  if (argument.starts_with("--")) {
    std::replace(argument.begin(), std::find(argument.begin(), argument.end(), '='), '_', '-');
  }
  return argument;
}

// Runs before the parser, which would report a misspelt --model as a missing one.
Status CheckSpelling(CLI::App& app, const std::vector<std::string>& arguments) {
  const std::string& first = arguments.front();
  if (first == "-h" || first == "--help" || first == "--version") return OkStatus();
  std::vector<std::string> commands;
  for (const CLI::App* command : app.get_subcommands({})) commands.push_back(command->get_name());
  if (std::count(commands.begin(), commands.end(), first) == 0) {
    return Invalid("the command must be ", absl::StrJoin(commands, "|"), ", not ", Quoted(first),
                   DidYouMean(first, commands));
  }
  std::vector<std::string> flags;
  for (const CLI::Option* option : app.get_subcommand(first)->get_options()) {
    for (const std::string& name : option->get_lnames()) flags.push_back("--" + name);
  }
  for (const std::string& argument : arguments) {
    const std::string flag = argument.substr(0, argument.find('='));
    if (!flag.starts_with("--") || std::count(flags.begin(), flags.end(), flag) > 0) continue;
    const std::string hint = DidYouMean(flag, flags);
    return Invalid("moiety ", first, " has no flag ", Quoted(flag), hint.empty() ? "; --help lists them" : hint);
  }
  return OkStatus();
}

}  // namespace

StatusOr<CommandLine> ParseCommandLine(std::vector<std::string> arguments) {
  CommandLine line;
  CLI::App app("Runs mixture-of-experts models with LoRA adapters, alone or under mpirun or srun.", "moiety");
  Declare(app, line);
  if (arguments.empty()) return Invalid("name a command\n", app.help());
  std::transform(arguments.begin(), arguments.end(), arguments.begin(), Respell);
  RETURN_IF_ERROR(CheckSpelling(app, arguments));
  std::reverse(arguments.begin(), arguments.end());
  try {
    app.parse(arguments);
  } catch (const CLI::CallForVersion& version) {
    return CommandLine{.text = absl::StrCat(version.what(), "\n")};
  } catch (const CLI::CallForHelp&) {
    return CommandLine{.text = app.help()};
  } catch (const CLI::Error& error) {
    return Invalid(error.what());
  }
  line.engine.serving = line.command == Subcommand::kServe;
  return line;
}

}  // namespace moiety
