- role: system
  content: >-
    Answer the finance question. Reply with the number alone, to two decimal places.
