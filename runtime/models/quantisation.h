// What a model's folder says of its quantisation. Any but block FP8 and MXFP4 is refused by name.
#pragma once

#include <string>

#include "runtime/models/config_reader.h"
#include "runtime/weights/formats.h"

namespace moiety {

Quantisation ReadQuantisation(ConfigReader& reader);

// Refuses the quantisations that show in the names of files, not in config.json.
Status RefuseForeignFiles(const std::string& model);

}  // namespace moiety
