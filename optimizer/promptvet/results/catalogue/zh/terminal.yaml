wrote: '已写入 {path}'
warning: '警告：{text}'
