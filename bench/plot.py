"""Draws the ratios of `make bench` beside their targets."""

import argparse
import json
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

TARGETS = {
    "decode_b1_of_floor": 0.60,
    "decode_b64_of_floor": 0.80,
    "moe_t1_vs_torch": 2.0,
    "moe_t64_of_floor": 0.85,
    "moe_t8192_vs_torch": 1.7,
    "lora_attention_of_base": 0.95,
    "lora_experts_of_base": 0.90,
    "lora_four_of_base": 0.85,
    "gpt_oss_b8_of_floor": 0.55,
    "mla_fp8_b64_of_floor": 0.65,
    "deterministic_of_default": 0.85,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path, help="an SVG or PNG file")
    arguments = parser.parse_args()
    report = json.loads(arguments.figures.read_text())
    rows = [row for row in reversed(TARGETS) if row in report["ratios"]]
    ratios = [report["ratios"][row] for row in rows]

    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    colours = ["#6aa5d8" if ratio >= TARGETS[row] else "#e8985e" for row, ratio in zip(rows, ratios, strict=True)]
    axes.bar_label(axes.barh(rows, ratios, color=colours), fmt="%.3f", padding=6)
    axes.scatter([TARGETS[row] for row in rows], rows, marker="|", s=200, color="black", label="Target")
    axes.set(title=f"Measured on one {report['gpu']}", xlim=(0, 1.12 * max(ratios)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(arguments.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
