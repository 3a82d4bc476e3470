// Reads how a model is quantised from its config. Every scheme but block FP8 and MXFP4 is refused by name.
#pragma once

#include <string>

#include "runtime/models/config_reader.h"
#include "runtime/weights/formats.h"

namespace moiety {

Quantisation ReadQuantisation(ConfigReader& reader);

// Applies --quantization fp8 to what the config says. It changes nothing for a model that is in FP8 already.
Status QuantiseToFp8(Quantisation& quantisation);

// Refuses the schemes that config.json does not show, but other files of the model do: GGUF and NVIDIA's exports.
Status RefuseForeignFiles(const std::string& model);

}  // namespace moiety
