# A million-parameter model, from scratch, on generated functions: a learning experiment in minutes.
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
  - kind: ppo
    steps: 160
    batch_tasks: 48
    group_size: 8
    skip_tied_groups: true
    temperature: 1.6  # A model that has converged on few examples is too sure of itself to explore.
    lr: 5.0e-4
    warmup_steps: 5
    final_lr_share: 0.1
    critic: shared
    center: group
    gae_lambda: 1.0
    value_coefficient: 0.1
    kl_coefficient: 0.001
    rewards:
      - {kind: execution, partial_credit: 0}
