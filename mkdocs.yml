site_name: tensorkeep
site_description: Save and load the whole state of a training run.
strict: true
theme: readthedocs

nav:
  - index.md
  - Using it:
      - guide.md
      - series.md
      - distributed.md
      - gpu.md
      - jax.md
      - compression.md
      - object-stores.md
      - other-formats.md
      - torch-files.md
      - command.md
  - Plug-ins:
      - torch.md
      - lightning.md
      - transformers.md
      - deepspeed.md
      - dcp.md
      - megatron.md
      - onnx.md
  - Reference:
      - api.md
      - guarantees.md
      - performance.md
      - format.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
