# What `groupstack-learn --scene NAME` uses when it is given no file. The stand-in's scenes are
# small and their episodes short, so a real game will want a lower rate and many more steps.
default_settings:
  trainer_type: ppo
  hyperparameters:
    batch_size: 256
    buffer_size: 2048
    learning_rate: 2.0e-3
    beta: 3.0e-3
    lambd: 0.9
  network_settings:
    normalize: true
    hidden_units: 64
  reward_signals:
    extrinsic:
      gamma: 0.97
  max_steps: 60000
  summary_freq: 4000
