# RLlib's PPO on the repair environment, from the same SFT as ppo-micro. It needs the `rllib` extra.
scratch: {width: 128, layers: 4, heads: 4}
gpus: auto
tasks:
  train: builtin:micro:5000
  held_out: 1000
env: {reply_format: whole, max_prompt_tokens: 128, max_reply_tokens: 56}
base: {formats: [whole]}
rollout: {backend: transformers, batch_samples: 256}
stages:
  - kind: sft
    demonstrations: 90
    steps: 1400
    batch_tasks: 4
    lr: 2.0e-3
    warmup_steps: 20
    final_lr_share: 0.05
    weight_decay: 0.5
    checkpoint_every: 500
  - kind: rllib
    steps: 60
    batch_tasks: 128
    temperature: 1.3
    lr: 1.0e-4
    partial_credit: 0
