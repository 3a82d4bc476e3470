// Reads how a model is quantised from its config. Every scheme but FP8, MXFP4 and INT4 is refused by name.
#pragma once

#include <string>

#include "runtime/models/config_reader.h"
#include "runtime/weights/formats.h"

namespace moiety {

Quantisation ReadQuantisation(ConfigReader& reader);

// Applies --quantization fp8 to what the config says. It changes nothing for a model that is in FP8 already.
Status QuantiseToFp8(Quantisation& quantisation);

// Refuses GGUF, which config.json does not show.
Status RefuseForeignFiles(const std::string& model);

// Adds what the folder's hf_quant_config.json says, if NVIDIA's Model Optimizer has written one.
Status ReadModelOptimizerFile(const std::string& folder, Quantisation& quantisation);

}  // namespace moiety
