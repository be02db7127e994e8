"""What the study trains. Every setting that is not named here is icvit's default."""

STOCK = "hf:facebook/dinov2-small"
SEEDS = (0, 1, 2)
SHORT = "steps=600"

# Frozen encoders, pretrained on all sets pooled: name -> (starting weights, settings).
DEFAULT, CONTINUED, BASELINE = "tiny, seed 0", "DINOv2-small, continued", "dinov2, 600 steps"
ENCODERS = {
    "tiny, untrained": (None, ["tiny", "steps=0"]),
    "dino, 600 steps": (None, ["tiny", "dino", SHORT]),
    "ibot, 600 steps": (None, ["tiny", "ibot", SHORT]),
    BASELINE: (None, ["tiny", "dinov2", SHORT]),
    **{f"tiny, seed {seed}": (None, ["tiny", "dinov2", f"seed={seed}"]) for seed in SEEDS},
    "DINOv2-small, stock": (STOCK, ["steps=0"]),
    CONTINUED: (STOCK, ["steps=720", "batch_size=32"]),
}
ALONE = "dinov2, 600 steps, on the scored set alone"
GPU_ENCODERS = {"ViT-S, 10,000 steps": (None, ["steps=10000"])}

# Changes to BASELINE. These decide the defaults, so they never meet a test row.
TRIALS = [
    "data.normalize=exposure",
    "data.normalize=dataset",
    "data.normalize=per-image",
    "augment.jitter=0",
    "loss.targets=centering",
    "optimizer.kind=adamw",
]
FEATURES = {  # of DEFAULT
    "cls": ["features.mean_patch=false"],
    "cls and mean patch (default)": [],
    "cls of 4 blocks": ["features.mean_patch=false", "features.blocks=4"],
    "cls of 4 blocks and mean patch": ["features.blocks=4"],
}

# Supervised, on each set alone. The first architecture's validation scores choose a rate for each start.
SHORT_FINETUNING, LONG_FINETUNING = ["steps=300", "eval_every=60"], ["steps=3000", "keep=last", "eval_every=0"]
RATES = (1e-3, 3e-3)
MASKED = ["chamaevit", "dcvit", "masking.ratio=0.5", "masking.patch_chance=1", "masking.channel_chance=0"]
ARCHITECTURES = {
    "DC-ViT": ["chadavit", "dcvit"],
    "DC-ViT, HCS": ["channelvit", "dcvit"],
    "MC-ViT": ["chadavit"],
    "MC-ViT, HCS": ["channelvit"],
    "DC-ViT, independent masks": MASKED,
    "DC-ViT, shared masks": [*MASKED, "masking.shared=true"],
}
