default_settings:
  trainer_type: ppo
  hyperparameters: {batch_size: 64, learning_rate_schedule: constant}
  max_steps: 5e6
  self_play: {save_steps: 1_000}
  reward_signals:
    curiosity: {encoding_size: 32}
behaviors:
  First: &first
    hyperparameters: {learning_rate_schedule: linear, beta: 1e-2}
    self_play: {save_steps: 7}
    keep_checkpoints: 4
    even_checkpoints: true
  Second:
    <<: *first
    network_settings: {memory: {sequence_length: 8}, normalize: yes}
    reward_signals:
      rnd: {encoding_size: 16}
      gail: {demo_path: demos, encoding_size: 16, network_settings: {num_layers: 1}}
environment_parameters:
  fixed: 3
  spread: {sampler_type: gaussian, sampler_parameters: {st_dev: 2}}
  ranges: {sampler_type: multirangeuniform, sampler_parameters: {intervals: [[1, 2], [5, 6]]}}
  wall:
    curriculum:
      - name: low
        value: {sampler_type: uniform, sampler_parameters: {max_value: 4, seed: 9}}
        completion_criteria: {behavior: First, measure: progress, threshold: 0.1}
      - {name: high, value: 8}
