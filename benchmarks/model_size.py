"""``python -m benchmarks.model_size``: LDM-DUN's parameters and multiply-adds at 256 × 256 × 28, beside the paper's.

The paper's "FLOPs" are multiply-adds (Wu et al., ECCV 2024, supplement, tables S1 and S6). Ours count the work
of the plain definitions, before the compiler folds any of it. Our parameters are those of the published files that
inference uses; the paper's 3.01 M is less than the 3.37 M that its three-stage file stores outside the true cube's
encoder.
"""

from rich.console import Console
from rich.table import Table

import cassi_fast as cf

# (stages, prior): millions of parameters, and G multiply-adds
PAPER_MODELS = {
    (3, "last"): (2.78, 31.84),
    (3, "all"): (3.01, 33.80),
    (9, "last"): (2.78, 88.68),
    (9, "all"): (3.01, 97.71),
}
PAPER_PARTS = {"condition_encoder": 2.41, "diffusion": 0.10, "stages": 31.70}


def count(model: cf.LDMDUN) -> dict[str, tuple[float, float]]:
    """Millions of parameters and G multiply-adds, for the parts that inference uses and for their "total"."""
    whole = cf.complexity(model)
    counted = {"total": whole} | {name: whole.parts[name] for name in ("condition_encoder", "diffusion")}
    parts = {name: (part.used_parameters / 1e6, part.multiply_adds / 1e9) for name, part in counted.items()}
    total = parts.pop("total")
    stages = total[0] - sum(size for size, _ in parts.values()), total[1] - sum(done for _, done in parts.values())
    return parts | {"stages": stages, "total": total}


def main() -> None:
    table = Table("", "M parameters", "paper", "G multiply-adds", "paper")
    for (stages, prior), (paper_size, paper_work) in PAPER_MODELS.items():
        parts = count(cf.LDMDUN(stages, prior=prior))
        size, work = parts.pop("total")
        table.add_row(f"{stages} stages, prior in {prior}", *(f"{n:.2f}" for n in (size, paper_size, work, paper_work)))
        for name, (size, work) in parts.items():
            paper = f"{PAPER_PARTS[name]:.2f}" if (stages, prior) == (3, "all") else ""
            table.add_row(f"  {name}", f"{size:.2f}", "", f"{work:.2f}", paper)
    Console().print(table)


if __name__ == "__main__":
    main()
