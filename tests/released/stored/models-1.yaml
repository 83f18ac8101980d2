trimtab: 1
default: chat
models:
  embed: sentence-transformers/all-MiniLM-L6-v2
  chat:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    preset: settings-1.yaml
    knobs: {temperature: 0.2}
    context: 512
    keep_alive: 1h30m
  Code:
    model: owner/coder-GGUF:Q4_K_M
    infill_template: infill-1.toml
    slots: 2
    repeatable: false
    draft: "off"
    keep_alive: -1
