# BoostAPR with a million-parameter model, from scratch, on generated functions. No test runs in PPO's reward.
scratch: {width: 128, layers: 4, heads: 4}
gpus: auto
tasks:
  train: builtin:micro-spaced:5000
  held_out: 1000
env: {reply_format: whole, max_prompt_tokens: 128, max_reply_tokens: 60}
base: {formats: [whole]}
rollout: {backend: transformers, batch_samples: 256}
stages:
  - kind: demonstrations
    tasks: 90
  - kind: sft
    steps: 1400
    batch_tasks: 4
    lr: 2.0e-3
    warmup_steps: 20
    final_lr_share: 0.05
    weight_decay: 0.5
    checkpoint_every: 500
  - kind: samples
    held_out_tasks: 400
    group_size: 8
    temperature: 1.6
  - kind: sequence_reward
    reads: task
    change: result
    pooling: mean
    imitation: 20
    likelihood: 0.2
    calibration_share: 0.05
    calibrate_in_sample: true
    epochs: 1
    lr: 1.0e-3
    warmup_steps: 20
    final_lr_share: 0.05
    weight_decay: 0.1
    checkpoint_every: 500
  - kind: line_reward
    start_from: sequence_reward
    reads: task
    change: result
    pooling: mean
    likelihood: 0.2
    steps: 100
    lr: 1.0e-4
    warmup_steps: 20
    final_lr_share: 0.05
    weight_decay: 0.1
    checkpoint_every: 500
  - kind: ppo
    steps: 60
    batch_tasks: 48
    group_size: 8
    skip_tied_groups: true
    temperature: 1.6
    lr: 3.0e-4
    warmup_steps: 5
    final_lr_share: 0.1
    critic: shared
    center: group
    gae_lambda: 1.0
    value_coefficient: 0.1
    kl_coefficient: 0.001
    rewards:
      - {kind: learned, sequence: sequence_reward, line: line_reward, credit: advantage}
      - {kind: format}
      - {kind: cut_off}
