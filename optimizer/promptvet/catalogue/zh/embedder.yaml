text_cut: '{model} 只读取文本的前 {tokens:d} 个 token，`similar` 看不到其余部分。'
