# iBOT's documented ViT-S/16 run, where it differs from DINO's.
presets: [dino-paper, ibot]
epochs: 800
batch_size: 1024
head: {prototypes: 8192, learn_gain: true, freeze: 0.00125}
teacher: {temperature: [0.04, 0.07], temperature_warmup: 0.0375}
optimizer: {warmup: 0.0125}
crops: {global_area: [0.25, 1.0], local_count: 10, local_area: [0.05, 0.25]}
masks: {share: 0.5, ratio: [0.1, 0.5], min_block: 16, max_block: 1.0}
