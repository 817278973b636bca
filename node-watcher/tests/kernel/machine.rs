//! One test's private corner of the machine.

use std::fs;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use serde_json::Value;

pub struct Machine {
    pub dir: PathBuf,
    /// A loop device with an empty ext4 on it. Scripts know it as `$DEV`.
    pub device: String,
    _temporary: tempfile::TempDir,
}

pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn until<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let limit = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < limit, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

impl Machine {
    /// Moves the calling thread, and so all that it starts, into a new mount namespace.
    pub fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNS)
            .expect("THIS TEST CANNOT RUN without root; use `cargo xtask test`");
        let none: Option<&str> = None;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
        let temporary = tempfile::tempdir().unwrap();
        let mut machine =
            Self { dir: temporary.path().to_owned(), device: String::new(), _temporary: temporary };
        machine.device =
            machine.sh("mkdir mnt; mke2fs -q -t ext4 disk 16M >/dev/null; losetup -f --show disk");
        machine.configure("");
        machine
    }

    /// `extra` continues the `[daemon]` section. The orchestrator is always external, so that the
    /// daemon never stops or unmounts anything on this machine.
    pub fn configure(&self, extra: &str) {
        let dir = self.dir.display();
        let config = format!(
            "[orchestrator]\nkind = 'external'\n[volumes]\ninclude = ['{dir}']\n\
             [daemon]\nstate_dir = '{dir}/state'\nsocket = '{dir}/run/socket'\nlisten = '127.0.0.1:0'\n{extra}"
        );
        fs::write(self.dir.join("config.toml"), config).unwrap();
    }

    fn command(&self, script: &str) -> Command {
        let mut command = Command::new("bash");
        let prelude = r#"PATH=$PATH:/usr/sbin; nw() { "$NW" --config "$DIR/config.toml" "$@"; }"#;
        command.args(["-e", "-c", &format!("{prelude}\n{script}")]).current_dir(&self.dir);
        command
            .env("NW", env!("CARGO_BIN_EXE_node-watcher"))
            .env("DIR", &self.dir)
            .env("DEV", &self.device);
        command.env("DBUS_SYSTEM_BUS_ADDRESS", format!("unix:path={}/no-bus", self.dir.display()));
        command.env_remove("NOTIFY_SOCKET").env("NO_PROXY", "127.0.0.1").stdin(Stdio::null());
        command
    }

    /// Runs a script, in which `nw` is the binary. Returns its status and all that it printed.
    pub fn try_sh(&self, script: &str) -> (i32, String) {
        let done = self.command(script).output().unwrap();
        let text = String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).trim().to_owned();
        (done.status.code().unwrap_or(-1), text)
    }

    pub fn sh(&self, script: &str) -> String {
        let (status, output) = self.try_sh(script);
        assert_eq!(status, 0, "`{script}` printed:\n{output}");
        output
    }

    pub fn json(&self, script: &str) -> (i32, Value) {
        let (status, output) = self.try_sh(&format!("{script} --json 2>/dev/null"));
        (
            status,
            serde_json::from_str(&output)
                .unwrap_or_else(|_| panic!("`{script}` printed:\n{output}")),
        )
    }

    /// Starts a script that ends in `exec`, so that the process is the one to kill.
    pub fn spawn(&self, script: &str) -> Process {
        Process(self.command(script).spawn().unwrap())
    }

    /// Starts a process that runs `setup` and then stays.
    pub fn holder(&self, setup: &str) -> Process {
        let process = self.spawn(&format!("{setup} sleep 600"));
        let name = format!("/proc/{}/comm", process.0.id());
        until("the holder", || fs::read_to_string(&name).ok().filter(|name| name == "sleep\n"));
        process
    }

    pub fn daemon(&self) -> Process {
        self.daemon_under("")
    }

    /// `wrapper` is a command that executes the rest of its line.
    pub fn daemon_under(&self, wrapper: &str) -> Process {
        let daemon =
            self.spawn(&format!(r#"exec {wrapper} "$NW" --config config.toml run 2>>daemon.log"#));
        until("the daemon", || (self.try_sh("nw status").0 == 0).then_some(()));
        daemon
    }

    pub fn facts(&self) -> Vec<Value> {
        self.sh("nw facts --json").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The daemon's whole answer to a request such as "GET /metrics".
    pub fn http(&self, request: &str) -> String {
        let address = self.json("nw status").1["listen"].as_str().unwrap().to_owned();
        let mut stream = std::net::TcpStream::connect(address).unwrap();
        write!(stream, "{request} HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        answer
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // A test that fails may leave its fence standing.
        let state = fs::read(self.dir.join("run/state.json")).unwrap_or_default();
        let state: Value = serde_json::from_slice(&state).unwrap_or_default();
        for volume in
            state["content"]["volumes"]["known"].as_object().into_iter().flat_map(|it| it.values())
        {
            if let Some(pid) = volume["fence"]["pid"].as_u64() {
                self.try_sh(&format!("grep -qx nw-fence /proc/{pid}/comm && kill {pid}"));
            }
        }
        self.try_sh("umount -q state || true; umount -qAR $DEV || true; losetup -d $DEV");
    }
}
