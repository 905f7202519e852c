# A tiny agent, from scratch, on generated projects: it must run the tests to learn which file has the bug.
scratch: {width: 128, layers: 4, heads: 4}
gpus: auto
tasks:
  train: builtin:micro-project:1500
  held_out: 300
env:
  agent: {tools: [view, edit, test, submit]}
  max_turns: 4
  max_prompt_tokens: 192
  max_reply_tokens: 32
rollout: {backend: transformers, batch_samples: 128}
executor: {sessions: 128}
stages:
  - kind: sft
    demonstrations: 120
    steps: 1000
    batch_tasks: 4
    lr: 2.0e-3
    warmup_steps: 20
    final_lr_share: 0.05
    weight_decay: 0.5
    checkpoint_every: 500
  - kind: ppo
    steps: 240
    batch_tasks: 16
    group_size: 8
    skip_tied_groups: true
    curriculum: {min_pass_rate: 0}
    temperature: 1.5
    lr: 3.0e-4
    warmup_steps: 5
    final_lr_share: 0.1
    critic: shared
    center: group
    gae_lambda: 1.0
    value_coefficient: 0.1
    kl_coefficient: 0.001
    rewards:
      - {kind: execution, partial_credit: 0}
      - {kind: format, weight: 0.2}
