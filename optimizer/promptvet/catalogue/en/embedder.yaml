text_cut: '{model} reads only the first {tokens:d} tokens of a text, so `similar` misses the rest.'
