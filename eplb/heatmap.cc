#include "eplb/heatmap.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/view.h"

namespace moiety {
namespace {

// In pixels.
constexpr int kPanelWidth = 384;
constexpr int kMargin = 56;
constexpr int kTop = 64;
constexpr int kLegendHeight = 72;

struct Grid {
  int layers;
  int ranks;
  double cell_width;
  int cell_height;
};

// Blue at half the mean or less, near white at the mean, red at twice the mean or more.
std::string Colour(double ratio) {
  constexpr std::array<int, 3> kEven = {247, 247, 247};
  constexpr std::array<int, 3> kCold = {33, 102, 172};
  constexpr std::array<int, 3> kHot = {178, 24, 43};
  const double position = std::log2(std::clamp(ratio, 0.5, 2.0));
  const std::array<int, 3>& end = position < 0 ? kCold : kHot;
  const auto channel = [&](int i) { return std::lround(std::lerp(kEven[i], end[i], std::abs(position))); };
  return absl::StrFormat("#%02x%02x%02x", channel(0), channel(1), channel(2));
}

std::string Text(double x, double y, const char* attributes, const std::string& text) {
  return absl::StrFormat("<text x=\"%g\" y=\"%g\" %s>%s</text>\n", x, y, attributes, text);
}

std::string Axes(const Grid& grid) {
  const int height = grid.layers * grid.cell_height;
  std::string svg =
      absl::StrFormat("<rect width=\"%d\" height=\"%d\" fill=\"none\" stroke=\"#bbb\"/>\n", kPanelWidth, height);
  svg += Text(kPanelWidth / 2.0, -20, R"(text-anchor="middle")", "rank");
  svg += Text(-height / 2.0, -30, R"svg(text-anchor="middle" transform="rotate(-90)")svg", "layer");
  for (int rank = 0; rank < grid.ranks; rank += CeilDiv(grid.ranks, 16)) {
    svg += Text((rank + 0.5) * grid.cell_width, -5, R"(text-anchor="middle")", absl::StrCat(rank));
  }
  for (int layer = 0; layer < grid.layers; layer += CeilDiv(16, grid.cell_height)) {
    svg += Text(-5, (layer + 0.5) * grid.cell_height + 4, R"(text-anchor="end")", absl::StrCat(layer));
  }
  return svg;
}

std::string Panel(const Grid& grid, int left, const char* title, const Loads& loads, const Placement& placement) {
  std::string svg = absl::StrFormat("<g transform=\"translate(%d,%d)\">\n", left, kTop);
  svg += Text(0, -40, R"(font-size="15" font-weight="bold")",
              absl::StrFormat("%s: imbalance %.3f", title, Imbalance(loads, placement)));
  for (int layer = 0; layer < grid.layers; ++layer) {
    const std::vector<double> ranks = RankLoads(loads[layer], placement.layers[layer], grid.ranks);
    const double mean = std::accumulate(ranks.begin(), ranks.end(), 0.0) / grid.ranks;
    for (int rank = 0; rank < grid.ranks; ++rank) {
      const double ratio = mean > 0 ? ranks[rank] / mean : 1;
      absl::StrAppendFormat(&svg,
                            "<rect x=\"%g\" y=\"%d\" width=\"%g\" height=\"%d\" fill=\"%s\">"
                            "<title>layer %d, rank %d: %.3f</title></rect>\n",
                            rank * grid.cell_width, layer * grid.cell_height, grid.cell_width, grid.cell_height,
                            Colour(ratio), layer, rank, ratio);
    }
  }
  return svg + Axes(grid) + "</g>\n";
}

std::string Legend(int top) {
  constexpr int kSwatch = 40;
  std::string svg = absl::StrFormat("<g transform=\"translate(%d,%d)\">\n", kMargin, top);
  int x = 0;
  for (const double ratio : {0.5, 0.7, 0.9, 1.0, 1.1, 1.4, 2.0}) {
    absl::StrAppendFormat(&svg, "<rect x=\"%d\" width=\"%d\" height=\"12\" fill=\"%s\"/>\n", x, kSwatch, Colour(ratio));
    svg += Text(x + kSwatch / 2.0, 26, R"(text-anchor="middle")", absl::StrCat(ratio));
    x += kSwatch;
  }
  return svg + Text(x + 10, 10, "", "rank load / mean rank load") + "</g>\n";
}

}  // namespace

std::string HeatMapSvg(const Loads& loads, const Placement& before, const Placement& after) {
  const int layers = static_cast<int>(loads.size());
  const Grid grid{layers, after.ranks, 1.0 * kPanelWidth / after.ranks, std::clamp(400 / std::max(layers, 1), 6, 32)};
  const int bottom = kTop + layers * grid.cell_height;
  return absl::StrFormat(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%1$d\" height=\"%2$d\" viewBox=\"0 0 %1$d %2$d\" "
      "font-family=\"sans-serif\" font-size=\"11\" shape-rendering=\"crispEdges\">\n"
      "<rect width=\"%1$d\" height=\"%2$d\" fill=\"white\"/>\n%3$s%4$s%5$s</svg>\n",
      2 * kPanelWidth + 5 * kMargin / 2, bottom + kLegendHeight, Panel(grid, kMargin, "Before", loads, before),
      Panel(grid, 2 * kMargin + kPanelWidth, "After", loads, after), Legend(bottom + 24));
}

}  // namespace moiety
