# A million-parameter model, from scratch, on generated functions: a learning experiment in minutes.
scratch: {width: 128, layers: 4, heads: 4}
tasks:
  train: builtin:micro:5000
  held_out: 1000
env: {reply_format: whole, max_prompt_tokens: 128, max_reply_tokens: 56}
base: {formats: [whole]}
rollout: {backend: transformers, batch_samples: 256}
stages:
  - kind: sft
    demonstrations: 130
    steps: 250
    batch_tasks: 16
    lr: 2.0e-3
    warmup_steps: 20
    final_lr_share: 0.05
    weight_decay: 0.1
    checkpoint_every: 200
  - kind: ppo
    steps: 80
    batch_tasks: 24
    group_size: 6
    temperature: 1.2
    lr: 3.0e-4
    warmup_steps: 2
    final_lr_share: 0.1
    critic: shared
    center: group
    gae_lambda: 1.0
    value_coefficient: 0.1
    kl_coefficient: 0.001
    rewards:
      - {kind: execution, partial_credit: 0}
