# Several messages as one. What follows the colon stands between the items.
commas: '{items:, }'
semicolons: '{items:；}'
bars: '{items: | }'
sentences: '{items}'
named: '{name}: {reason}'
