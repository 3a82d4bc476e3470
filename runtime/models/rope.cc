// Computes the frequencies of rotary embeddings from a config, with linear, YaRN or Llama 3 scaling.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "runtime/models/families.h"

namespace moiety {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr const char* kRotaryFactorKey = "partial_rotary_factor";

struct Scaling {
  double theta = 0;
  double factor = 1;
  int original_length = 0;
};

// Moves a frequency towards frequency / factor by `share`.
void Interpolate(float& frequency, double share, double factor) {
  share = std::clamp(share, 0.0, 1.0);
  frequency = static_cast<float>(frequency * (1 - share + share / factor));
}

void ApplyYarn(ConfigReader& section, const Scaling& scaling, RopeConfig& rope) {
  const double width = rope.width();
  const auto channel_with_turns = [&](double turns) {
    return width * std::log(scaling.original_length / (turns * kTurn)) / (2 * std::log(scaling.theta));
  };
  double low = channel_with_turns(section.Positive("beta_fast", 32));
  double high = channel_with_turns(section.Positive("beta_slow", 1));
  if (section.Flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, width - 1);
  const double span = high == low ? 0.001 : high - low;
  for (size_t i = 0; i < rope.frequencies.size(); ++i) {
    Interpolate(rope.frequencies[i], (static_cast<double>(i) - low) / span, scaling.factor);
  }
}

void ApplyLlama3(ConfigReader& section, const Scaling& scaling, RopeConfig& rope) {
  const double low = section.Positive("low_freq_factor");
  const double high = section.Positive("high_freq_factor");
  section.Require(high > low, "high_freq_factor", "it must exceed low_freq_factor");
  for (float& frequency : rope.frequencies) {
    const double turns = scaling.original_length * static_cast<double>(frequency) / kTurn;
    Interpolate(frequency, (high - turns) / (high - low), scaling.factor);
  }
}

// An unknown key might change the result, so it is refused rather than ignored.
void RefuseUnknownKeys(ConfigReader& section) {
  static constexpr std::string_view kKnown[] = {
      "type", "rope_type", "rope_theta", "factor", "original_max_position_embeddings", "partial_rotary_factor",
      "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim", "apply_yarn_scaling",
      "low_freq_factor", "high_freq_factor",
      // These choose among the three axes of a position, which are equal for text.
      "mrope_section", "mrope_interleaved"};
  for (const std::string& key : section.Keys())
    section.Require(std::ranges::count(kKnown, key) > 0, key, "that key is not supported");
}

// How many of a head's `width` channels are rotated. The factor may lie in the config itself, or in either section.
int ReadRotatedWidth(ConfigReader& reader, ConfigReader& parameters, ConfigReader& scaling, int width,
                     double fallback) {
  double factor = reader.Positive(kRotaryFactorKey, reader.IsNull(kRotaryFactorKey) ? 1 : fallback);
  ConfigReader* holder = &reader;
  for (ConfigReader* section : {&parameters, &scaling}) {
    if (!section->Has(kRotaryFactorKey)) continue;
    const double outer = std::exchange(factor, section->Positive(kRotaryFactorKey));
    holder->Require(!holder->Has(kRotaryFactorKey) || outer == factor, kRotaryFactorKey,
                    "the rope parameters hold another value");
    holder = section;
  }
  const int rotated = static_cast<int>(width * std::min(factor, 1.0));
  holder->Require(factor <= 1 && rotated > 0 && rotated % 2 == 0, kRotaryFactorKey,
                  absl::StrCat("it must pick an even number of a head's ", width, " channels"));
  return rotated;
}

}  // namespace

RopeReading ReadScaledRope(ConfigReader& reader, ConfigReader& section, int width, double theta, int max_positions) {
  const std::string type = section.OneOf(section.Either("rope_type", "type"), {"default", "linear", "yarn", "llama3"});
  RefuseUnknownKeys(section);
  section.Require(type != "default" || section.Positive("factor", 1) == 1, "factor",
                  "no rope_type says how to apply it");
  Scaling scaling{.theta = theta};
  RopeReading reading;
  RopeConfig& rope = reading.rope;
  for (int channel = 0; channel < width; channel += 2) {
    rope.frequencies.push_back(
        1 / std::pow(static_cast<float>(scaling.theta), static_cast<float>(channel) / static_cast<float>(width)));
  }
  if (type == "default") return reading;

  const std::string length_key = "original_max_position_embeddings";
  scaling.original_length = reader.Count(length_key, section.Count(length_key, max_positions));
  scaling.factor = section.Positive("factor");
  const auto magnitude = [&](double weight) {
    return scaling.factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(scaling.factor);
  };
  const double mscale = section.NotNegative("mscale", 0);
  const double mscale_all = section.NotNegative("mscale_all_dim", 0);
  if (section.Flag("apply_yarn_scaling", true)) {
    reading.latent_softmax_factor = magnitude(mscale_all) * magnitude(mscale_all);
  }
  if (type == "yarn") {
    ApplyYarn(section, scaling, rope);
    const double derived = mscale > 0 && mscale_all > 0 ? magnitude(mscale) / magnitude(mscale_all) : magnitude(1);
    rope.magnitude = static_cast<float>(section.Positive("attention_factor", derived));
  } else if (type == "llama3") {
    ApplyLlama3(section, scaling, rope);
  } else {
    for (float& frequency : rope.frequencies) Interpolate(frequency, 1, scaling.factor);
  }
  return reading;
}

RopeReading ReadRope(ConfigReader& reader, int width, double default_theta, int max_positions,
                     std::optional<double> default_rotary_factor) {
  // As in transformers, rope_scaling takes precedence over rope_parameters. The theta in rope_parameters still counts,
  // so that --hf-overrides can add a scaling without repeating it.
  ConfigReader parameters = reader.Section("rope_parameters");
  ConfigReader section =
      reader.Section(reader.Section("rope_scaling").Keys().empty() ? "rope_parameters" : "rope_scaling");
  if (parameters.Has("factor") && !reader.Section("rope_scaling").Keys().empty())
    reader.Either("rope_scaling", "rope_parameters");
  if (default_rotary_factor) {
    width = ReadRotatedWidth(reader, parameters, section, width, *default_rotary_factor);
  } else {
    for (ConfigReader* place : {&reader, &section})
      place->Require(place->Positive(kRotaryFactorKey, 1) == 1, kRotaryFactorKey, "this family supports only 1");
  }
  const double theta =
      section.Positive("rope_theta", parameters.Positive("rope_theta", reader.Positive("rope_theta", default_theta)));
  reader.Require(!reader.Has("rope_theta") || reader.Positive("rope_theta") == theta, "rope_theta",
                 "the rope parameters hold another value");
  return ReadScaledRope(reader, section, width, theta, max_positions);
}

}  // namespace moiety
