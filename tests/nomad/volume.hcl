type        = "csi"
id          = "db"
name        = "db"
external_id = "disk-7"
plugin_id   = "lab"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
