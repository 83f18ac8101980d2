temperature: 1.3
temperature_last: true
tfs: 0.9
eta_cutoff: 3
repetition_penalty: 1.15
adaptive_target: 0
penalty_alpha: 0
dry_sequence_breakers: '"\n", ","'
