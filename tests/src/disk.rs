//! A guest's data disk, as seen from outside.

use std::path::PathBuf;

use anyhow::Result;
use sha2::{Digest, Sha256};

use crate::shell::{output, sbin};

pub struct Disk {
    pub(crate) image: PathBuf,
}

impl Disk {
    pub(crate) fn format(image: PathBuf) -> Result<Self> {
        output(sbin("mke2fs").args(["-q", "-t", "ext4"]).arg(&image).arg("64M"))?;
        Ok(Self { image })
    }

    /// What a storage system would get if it detached the disk now.
    pub fn snapshot(&self) -> Result<Self> {
        let image = self.image.with_extension("snapshot");
        std::fs::copy(&self.image, &image)?;
        Ok(Self { image })
    }

    /// Whether the filesystem was unmounted, with no journal left to replay and no errors.
    pub fn is_clean(&self) -> Result<bool> {
        let header = output(sbin("dumpe2fs").arg("-h").arg(&self.image))?;
        Ok(!header.contains("needs_recovery")
            && output(sbin("e2fsck").arg("-fn").arg(&self.image)).is_ok())
    }

    /// A file's SHA-256.
    pub fn checksum(&self, path: &str) -> Result<String> {
        let file =
            sbin("debugfs").args(["-R", &format!("cat {path}")]).arg(&self.image).output()?;
        Ok(format!("{:x}", Sha256::digest(file.stdout)))
    }

    /// A file's content, or nothing if it is not there.
    pub fn read(&self, path: &str) -> Result<String> {
        output(sbin("debugfs").args(["-R", &format!("cat {path}")]).arg(&self.image))
    }
}
