"""Test cases: reading and editing their files, splitting them into train and held-out sets, and getting new ones.

- `files`, with `json_yaml`, `tables`, `workbook` and `sheets`: the file formats, as rows.
- `reading` and `fields`: rows as `Case` objects.
- `identity`, with `typos` and `dialogues`: finding duplicates, and the cases that belong together.
- `split` and `lock`: drawing the split, and pinning it between runs.
- `importing` and `generation`: new cases from other tools' files, and from an LLM.
"""
