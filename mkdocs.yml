site_name: acclimate
site_description: Adapt a model to a new domain without its labels, and learn whether that helped.
strict: true
use_directory_urls: false # The built site then also opens from the disk.
exclude_docs: generate/
extra_css: [tables.css]

theme:
  name: material
  font: false # No request to a font service.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/inputs.md
      - guides/pictures.md
      - guides/text.md
      - guides/sound.md
      - guides/series.md
      - guides/regression.md
      - guides/sites.md
      - guides/own-model.md
      - guides/network.md
      - guides/decisions.md
      - guides/labelling.md
      - guides/monitoring.md
      - guides/export.md
      - guides/serving.md
      - guides/python.md
      - guides/scaling.md
      - guides/robust.md
      - guides/research.md
      - guides/reproducing.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/recipes.md
      - reference/runs.md
      - glossary.md
  - Explanation:
      - explanation/when-it-helps.md
      - explanation/choosing.md
      - explanation/papers.md
      - explanation/theory.md
      - architecture.md
  - results.md
