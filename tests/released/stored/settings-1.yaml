# Terse answers
trimtab: 1
temperature: .7
min_p: 1e-3
max_tokens: 200
ignore_eos: False
stop:
  - "\n\n"
  - Fin é
logit_bias: {42: -1.5}
order: [min_p, temperature]
answer_top_k: 20
