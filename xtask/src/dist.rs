//! The .deb, the .rpm and the tarball. The program itself lays down the files that go in them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use lab::shell::{output, run};
use tempfile::TempDir;

use crate::{checkout, setup};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAINTAINER: &str = "The node-watcher authors <maintainers@node-watcher.example>";

/// A package's tree, at `root` in a directory of its own.
struct Stage {
    dir: TempDir,
    /// The source tree that gives the manual and the maintainer scripts.
    source: PathBuf,
}

pub fn all(program: &Path, out: &Path) -> Result<()> {
    setup::packages(&["binutils", "dpkg-dev", "lintian", "rpm", "xz-utils"])?;
    fs::create_dir_all(out)?;
    let (stage, machine) = (Stage::of(checkout(), program)?, std::env::consts::ARCH);
    let rpm = stage.rpm(out)?;
    let name = format!("node-watcher-{VERSION}-{machine}");
    stage.sh(&format!(
        "mkdir {name}; cp -r root/usr/bin/node-watcher root/usr/{{lib,share}} {name}; mv {name}/share/doc/*/* {name}; rm -r {name}/share/doc
         cp \"$CHECKOUT/LICENSE-APACHE\" {name}; tar --owner=0 --group=0 --sort=name -czf tarball {name}"
    ))?;
    let tarball = out.join(format!("{name}.tar.gz"));
    fs::copy(stage.dir.path().join("tarball"), &tarball)?;
    let deb = out.join(format!("node-watcher_{VERSION}_{}.deb", architecture()?));
    let libraries =
        stage.sh("mkdir debian; : >debian/control; dpkg-shlibdeps -O root/usr/bin/node-watcher")?;
    stage.deb(&deb, &libraries.replace("shlibs:Depends=", ", "), "xz")?;
    run(Command::new("lintian").args(["--allow-root", "--fail-on", "error,warning"]).arg(&deb))?;
    [deb, rpm, tarball].iter().for_each(|file| println!("wrote {}", file.display()));
    Ok(())
}

/// The same .deb around the lab's static program, made quickly.
pub fn for_the_lab(programs: &Path) -> Result<()> {
    lab_package(checkout(), &programs.join("node-watcher"), &programs.join("node-watcher.deb"))
}

/// Likewise for a program that was built from the tree at `source`.
pub fn lab_package(source: &Path, program: &Path, deb: &Path) -> Result<()> {
    Stage::of(source, program)?.deb(deb, "", "none")
}

fn architecture() -> Result<String> {
    output(Command::new("dpkg").arg("--print-architecture"))
}

impl Stage {
    fn of(source: &Path, program: &Path) -> Result<Self> {
        let stage = Self { dir: tempfile::tempdir()?, source: source.to_owned() };
        fs::copy(program, stage.dir.path().join("program"))?;
        stage.sh(
            "./program package stage \"$PWD/root\"; install -Ds program root/usr/bin/node-watcher
             mkdir -p root/etc/node-watcher/config.d root/usr/share/doc/node-watcher; gzip -9n root/usr/share/man/man?/*
             cp -r \"$CHECKOUT\"/{README.md,LICENSE-MIT,docs,deploy} root/usr/share/doc/node-watcher; chmod -R go=u,go-w root",
        )?;
        Ok(stage)
    }

    fn template(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(self.source.join("xtask/packaging").join(name))?
            .replace("@VERSION@", VERSION))
    }

    fn sh(&self, script: &str) -> Result<String> {
        let mut bash = Command::new("bash");
        output(
            bash.args(["-ec", &format!("umask 022; {script}")])
                .env("CHECKOUT", &self.source)
                .current_dir(&self.dir),
        )
    }

    fn rpm(&self, out: &Path) -> Result<PathBuf> {
        fs::write(self.dir.path().join("spec"), self.template("node-watcher.spec")?)?;
        let name = self.sh(
            "rpmbuild -bb --quiet --define \"_topdir $PWD/rpm\" --define \"_dbpath $PWD/rpm/db\" --define \"staged $PWD/root\" \
                --define '_build_id_links none' --define '__os_install_post %nil' spec >&2
             mv rpm/RPMS/*/*.rpm .; ls *.rpm",
        )?;
        fs::copy(self.dir.path().join(&name), out.join(&name))?;
        Ok(out.join(name))
    }

    /// This changes the tree to Debian's ways, and so comes last.
    fn deb(&self, file: &Path, libraries: &str, compression: &str) -> Result<()> {
        let maintainer = std::env::var("MAINTAINER").unwrap_or(MAINTAINER.to_owned());
        let date = self.sh("date -Ru ${SOURCE_DATE_EPOCH:+-d @$SOURCE_DATE_EPOCH}")?;
        let changelog = format!(
            "node-watcher ({VERSION}) stable; urgency=medium\n\n  * Version {VERSION}.\n\n -- {maintainer}  {date}\n"
        );
        let control = self
            .template("control")?
            .replace("@ARCHITECTURE@", &architecture()?)
            .replace("@MAINTAINER@", &maintainer)
            .replace("@SIZE@", &self.sh("du -sk root | cut -f1")?)
            .replace("@LIBRARIES@", libraries);
        fs::write(self.dir.path().join("changelog"), changelog)?;
        fs::write(self.dir.path().join("control"), control)?;
        self.sh(&format!(
            "cd root; from=$CHECKOUT/xtask/packaging; doc=usr/share/doc/node-watcher
             mv usr/share/zsh/{{site-functions,vendor-completions}}
             install -m 644 \"$from/copyright\" $doc; gzip -9n <../changelog >$doc/changelog.gz
             install -D -t DEBIAN \"$from\"/{{preinst,postinst,prerm,postrm}}; install -m 644 ../control DEBIAN
             find usr -type f -exec md5sum {{}} + >DEBIAN/md5sums
             dpkg-deb --root-owner-group -Z{compression} --build . ../deb"
        ))?;
        Ok(fs::copy(self.dir.path().join("deb"), file).map(drop)?)
    }
}
