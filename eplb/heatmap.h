// Draws the heat map of `moiety plan --heatmap`: every rank's load before and after a plan.
#pragma once

#include <string>

#include "eplb/loads.h"

namespace moiety {

// An SVG document with two panels on one colour scale: a row per layer, a column per rank.
std::string HeatMapSvg(const Loads& loads, const Placement& before, const Placement& after);

}  // namespace moiety
